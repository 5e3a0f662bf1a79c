"""Judging a converted program against fp32, without knowing where the engine rounds."""
