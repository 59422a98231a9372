"""The site's pages, scripts' data and tables, and writing them into a folder."""
