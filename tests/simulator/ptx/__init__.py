"""Translates PTX to C, so that what runs is what NVIDIA's compiler made, with its maths library and our `asm`."""
