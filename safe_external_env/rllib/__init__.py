"""Everything that imports Ray, or knows how one version of it differs from another."""
