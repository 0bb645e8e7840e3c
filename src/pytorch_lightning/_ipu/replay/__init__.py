"""Proves that a call of a step or of a module does the same again, and then skips its Python.

In this folder, a *call* is one run of a step method or of a module, unless the text speaks of a torch call.
``replayer.py`` is the entry point. It has a ``Recording`` run the call under a ``Proof``, which collects guards in a
``Footprint``. The outcome is a ``Region``, which takes the place of the call's Python while its guards hold.
"""
