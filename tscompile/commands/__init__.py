"""One file for each subcommand of `tscompile`. They import torch only once they need it."""
