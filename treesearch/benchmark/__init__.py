"""The fork benchmark, behind both `treesearch bench` and `make bench`: treesearch beside a baseline and peers."""
