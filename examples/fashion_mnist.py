"""An MLP on Fashion-MNIST, from Debian's package dataset-fashion-mnist or from the folder --data."""

from compare import compare

if __name__ == "__main__":
    compare("mlp", __doc__)
