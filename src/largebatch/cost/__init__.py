"""The cost model: what a step takes on some hardware, from timings made there or else from data sheets."""
