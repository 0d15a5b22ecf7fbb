"""The kinds of task that `data.task` names. Each module's `build` makes one from a `Setup`."""
