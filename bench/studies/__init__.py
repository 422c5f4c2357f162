"""The papers' experiments that are no attack on a benchmarked model. Each gives one table."""
