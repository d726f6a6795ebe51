"""SVG diagrams and GIF animations."""
