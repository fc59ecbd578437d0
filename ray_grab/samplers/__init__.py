"""The faces for plain PyTorch. None imports Ray."""
