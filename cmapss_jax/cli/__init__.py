"""One short absl script per command. Each defines `define_flags(flag_values)` and `run_command(flag_values)`."""
