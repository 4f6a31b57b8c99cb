name: A Compare result
description: Tell us what Quickstep gains on your card. A small gain, or none, is as useful as a large one.
title: "Result: "
body:
  - type: textarea
    id: result
    attributes:
      label: The result
      description: In the Quickstep panel, click Compare, and then Copy result. It holds no prompt, file name or user name.
    validations:
      required: true
  - type: dropdown
    id: picture
    attributes:
      label: Did the two pictures look the same?
      options: ["Yes", "They differed, and were equally good", "Quickstep's was worse"]
  - type: textarea
    id: remarks
    attributes:
      label: Anything else
      description: Such as LoRAs, other speed-up nodes, or the flags that you start ComfyUI with.
