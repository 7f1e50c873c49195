import pytest

from support.command_line import echo, save_model, twinfer_command  # noqa: F401


@pytest.fixture
def model_file(tmp_path):
    return save_model(tmp_path / "small model.onnx")
