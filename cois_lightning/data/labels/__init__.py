"""Read and interpret labels: label tables, raters' annotations, lexicons and bounding boxes."""
