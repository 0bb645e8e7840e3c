"""From a step's torch calls to forms that PopTorch gets right."""
