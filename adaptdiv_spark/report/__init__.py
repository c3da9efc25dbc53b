"""One self-contained HTML page: no script, no network, and charts as inline SVG."""
