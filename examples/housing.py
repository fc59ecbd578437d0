"""An MLP on California Housing. --data names the folder with housing.csv (see doc/benchmarks.md)."""

from compare import compare

if __name__ == "__main__":
    compare("housing", __doc__)
