"""What makes attacks fast. Attacks see only the `Executor`."""
