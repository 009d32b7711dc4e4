"""The studies, benchmarks and simulations that produce the tables in the docs."""
