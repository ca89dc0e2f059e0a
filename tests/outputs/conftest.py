from browser_fixtures import browser, open_tab  # noqa: F401 - Registers the fixtures.
