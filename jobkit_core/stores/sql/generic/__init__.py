"""Any database that SQLAlchemy has a dialect for, such as SQL Server. The other folders build on these classes."""
