"""`madlib bench`: wall-clock time and peak memory of what users call, as ratios within one run."""
