"""Running a variant's compiled code.

``native`` loads TVM's runtime and the package's library, with whose kernels ``weights`` packs the
stored weights. ``executor`` gives the model a thread of its own, and passes each call's inputs,
checked by ``tensors``, to one of the ``sessions`` on that thread. ``profiling`` times the layers.
"""
