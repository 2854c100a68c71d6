"""What only verbs does. Like the conformance suite, these run with `--transport verbs --host ADDRESS`."""
