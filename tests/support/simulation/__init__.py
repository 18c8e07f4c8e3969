"""GPU machines that are not there. docs/testing.md says what they prove, and what they cannot."""
