"""The built-in problems. They use the public interface alone, so each is also an example."""

PRESETS = {
    **dict.fromkeys(["wells", "line", "convection", "hyperelasticity"], "steady"),
    **dict.fromkeys(["tumor", "plume"], "transient"),
    "tomography": "tomography",
    **dict.fromkeys(["helmholtz", "darcy"], "public"),
    "zones": "zones",
    "control": "control",
}
"""The module of this package that defines each preset, as a function of the same name."""
