"""The built-in configs. They import no numerical library, so that `--help` and flag errors are fast."""
