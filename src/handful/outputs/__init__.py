"""Writers of results: tables, sorted copies, reports and diagnostic text."""
