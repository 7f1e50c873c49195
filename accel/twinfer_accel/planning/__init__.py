"""The OpenCL twin's own choices: layout, fusion, step order and lifetimes."""
