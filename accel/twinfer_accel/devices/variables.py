"""The environment variables through which a driver's compiler can be told to make other code."""

import os

_PREFIXES = {
    "PoCL": ("POCL_",),
    "Intel's CPU runtime": ("CL_CONFIG_", "VOLCANO_"),
    "Intel's GPUs": ("IGC_", "NEO", "Inject", "OverrideDefaultFP64Settings"),
    "AMD": ("AMD_OCL_", "AMD_COMGR_", "OCL_CODE_", "HSA_OVERRIDE_"),
    "Mesa": ("RUSTICL_", "CLOVER_", "CLC_", "NIR_", "LP_", "GALLIVM_", "ACO_", "AMD_DEBUG"),
    "clvk": ("CLVK_",),
    "Oclgrind": ("OCLGRIND_BUILD_OPTIONS",),
}
_HARMLESS = {
    "POCL_AFFINITY",
    "POCL_CACHE_DIR",
    "POCL_DEBUG",
    "POCL_MAX_PTHREAD_COUNT",
    "RUSTICL_ENABLE",
}
"""Any other variable of a driver's counts, so one that a new release adds is safe."""

_history: list[dict[str, str]] = []


def history() -> list[dict[str, str]]:
    """Each setting of the variables that this process has had, up to the present one.

    A driver may read a variable only once, so one that has been unset since may still apply.
    """
    prefixes = tuple(prefix for own in _PREFIXES.values() for prefix in own)
    names = [name for name in os.environ if name.startswith(prefixes) and name not in _HARMLESS]
    setting = {name: os.environ[name] for name in sorted(names)}
    if not _history or _history[-1] != setting:
        _history.append(setting)
    return list(_history)
