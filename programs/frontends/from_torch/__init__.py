"""The importer of PyTorch's graphs. Of its modules, only ``exporting`` works without PyTorch."""
