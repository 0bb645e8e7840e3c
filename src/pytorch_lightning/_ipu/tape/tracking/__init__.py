"""The parts of the ``Tracker``, which knows the present value of each tensor of a step.

Each class extends the one before it, and calls only what that one has: ``Matcher``, ``HistoryTracker``,
``ViewTracker``, ``WeightTracker``, ``ValueTracker``, ``WriteTracker``. They make up one object, since every torch call
of a step passes through them. Each declares its fields, and the ``Tracker`` sets them all.
"""
