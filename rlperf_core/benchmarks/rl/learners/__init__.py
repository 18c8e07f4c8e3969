"""The training loops. They import torch, so only a child process loads them."""
