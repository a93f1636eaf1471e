"""Everything lmkin raises on purpose: a `ValueError` or an `OSError`, and always an `LmkinError`."""


class LmkinError(Exception):
    """A failure whose message names the cause and the way out."""


class UsageError(LmkinError, ValueError):
    """A name, option or input file that cannot be used as given."""


class CheckpointError(LmkinError, ValueError):
    """Model or adapter files that are broken, unsafe, or not what they claim to be."""


class UnknownSwitch(CheckpointError):
    """A config that describes another network than its plugin knows."""


class PluginError(LmkinError, ValueError):
    """A plugin that is broken, or that clashes with another."""


class HubError(LmkinError, OSError):
    """A model that cannot be fetched."""


class StorageError(LmkinError, OSError):
    """A file or folder that cannot be read or written."""


def from_a_newer_lmkin(source: object, unknown: str) -> CheckpointError:
    """For a stored version, type or field that this release does not know. What holds it is not to be made again."""
    return CheckpointError(f"{source} has {unknown}, which this lmkin does not know. Upgrade lmkin to open it.")
