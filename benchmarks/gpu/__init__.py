"""`make test-gpu`: checks and times the package on a GPU. docs/gpus.md lists the cases."""
