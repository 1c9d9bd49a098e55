"""Add-ons: classes that are learnt beside a frozen base. Nothing is imported here, so that `inspect` starts quickly."""
