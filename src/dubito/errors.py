"""The exceptions and the warning that dubito raises on purpose."""


class InputError(ValueError):
    """A fault in the data, a file or an option. The message names the cause and the remedy."""


class TrainingError(RuntimeError):
    """Training could not produce a usable model."""


class ExportError(RuntimeError):
    """An exported graph did not give the answers of its model."""


class DubitoWarning(UserWarning):
    """The answer stands, but is weaker than what was asked for."""
