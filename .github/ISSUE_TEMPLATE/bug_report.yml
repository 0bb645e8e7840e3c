name: Bug report
description: Something fails, or gives another result than on the CPU
labels: [bug]
body:
  - type: textarea
    id: what
    attributes:
      label: What happened, and what did you expect?
      description: Include the whole traceback, if there is one.
    validations:
      required: true
  - type: textarea
    id: script
    attributes:
      label: A short script that shows it
      render: python
    validations:
      required: true
  - type: dropdown
    id: device
    attributes:
      label: Where does it happen?
      multiple: true
      options:
        - On real IPUs
        - On the emulator (POPTORCH_EMULATOR=1)
        - With accelerator="cpu" too
    validations:
      required: true
  - type: textarea
    id: doctor
    attributes:
      label: The output of `python -m lightning_ipu doctor`
      description: Run it in the same shell as your script. It prints paths, so remove any that are private.
      render: text
    validations:
      required: true
