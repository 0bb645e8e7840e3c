"""What stands in for PopTorch's compiled core, PopART and the IPU.

``tracer`` runs the model's Python once and yields a forward ``graph``; ``checks`` and ``losses`` hold it to PopTorch's
rules; ``lowering`` differentiates it, as PopART would; ``codegen`` turns the result into a function; ``executable``
runs that function on its own copy of the weights.
"""
