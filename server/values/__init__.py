"""The plain values that cross between the other packages."""
