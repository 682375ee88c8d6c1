"""``--tune``: measuring schedules other than the kernels' own choice."""
