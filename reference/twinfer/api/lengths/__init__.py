"""Calls whose lengths are known only at run time, and the caches that they carry."""
