"""Writes the Relax VM bytecode that runs a `Program`.

choice          Decides between the two forms of bytecode, which ``--executor`` names.
graph           The form for static shapes without control flow.
vm              The form for everything else; `size_registers` evaluates its dimensions.
memory_plan     Storage lifetimes, and offsets in the arena.
weights         Offsets of the constants, and the plan by which loading fills them.
gpu_calls       Launches and copies on a GPU.
profiling       The timer calls of the ``profile`` function.
assembler       Instructions, registers and jumps.
executable      The result: bytecode, named kernels and weights.
"""
