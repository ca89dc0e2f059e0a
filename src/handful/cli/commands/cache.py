"""`handful cache`: show or clear the cache."""

from click import Choice, argument, command

from handful.cli import display
from handful.utils import cache


@command("cache")
@argument("action", type=Choice(["show", "clear"]), default="show")
def manage_cache(action: str) -> None:
    """Show the cache's location and size, or clear it."""
    if action == "clear":
        for section in cache.SECTIONS:
            cache.clear(section)
    rows = [
        (section, f"{cache.compute_size(section) / 10**6:.1f}", str(cache.get_directory(section)))
        for section in cache.SECTIONS
    ]
    display.print_rows(("part", "megabytes", "folder"), rows)
