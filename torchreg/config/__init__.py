"""The options, their validation, and YAML files of options."""
