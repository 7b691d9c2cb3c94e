"""A made-up step to a second format, for each kind of layout."""

from sqlalchemy import select


def rename_jobs(layout, most=None):
    if hasattr(layout, "tables"):
        jobs = layout.tables.jobs
        ids = layout.connection.scalars(select(jobs.c.id)).all()[:most]
        layout.connection.execute(jobs.update().where(jobs.c.id.in_(ids)).values(name="Renamed"))
    elif hasattr(layout, "prefix"):
        execute, bodies = layout.connection.execute, f"{layout.prefix}bodies"
        for job_id in execute("HKEYS", bodies)[:most]:
            execute("HSET", bodies, job_id, execute("HGET", bodies, job_id).replace(b'["Task"', b'["Renamed"'))
    else:
        layout.jobs.update_many({"_id": {"$in": layout.jobs.distinct("_id")[:most]}}, {"$set": {"name": "Renamed"}})
