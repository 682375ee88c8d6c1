"""The ``.sight`` package format: a zip of a manifest, compiled code, weights and reference tensors.

The compiler hands ``contents`` to ``writing``, which describes them in a ``manifest``, with the
pre- and post-processing as a ``recipe`` with its decoder's ``options``, and stores all of it in an
``archive``. ``reading`` opens the file again and checks it, if asked against ``signatures`` by
trusted ``keys``. Reference tensors are ``tensor_files``, and large ones have a ``compact`` form.
All variants share one member of ``weights``.
"""
