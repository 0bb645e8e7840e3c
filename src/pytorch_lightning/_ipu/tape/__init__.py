"""From a step's Python to a graph, and values back.

Read ``graph.py``, ``recorder.py`` and ``step.py`` first. These words have one meaning in this folder:

A *torch call* is one use of a torch function or of an operator by a step. It is a ``Call`` if it is a node of the
graph, and a ``HostCall`` if the host has made it at once. A call of the device is always named in full.

A *value* is one result of a node. Its *form* is its ``TensorMetadata``, and its *history* is the way that a gradient
takes from it. A value holds no numbers: each ``Step`` has its own for the values that it knows.

A *graph break* is a torch call on the device's tensors that cannot be a node. A *wrapper* is an instance of a user's
subclass of ``Tensor`` with a stand-in behind it.
"""
