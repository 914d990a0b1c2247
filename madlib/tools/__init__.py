"""For developing madlib: the speed benchmark, conformance checks, synthetic checkpoints and demo training."""
