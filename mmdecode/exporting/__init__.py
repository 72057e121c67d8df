"""A run's answers as training sets, tables and a page to review."""

from mmdecode.exporting.formats import Exported, export

__all__ = ["Exported", "export"]
