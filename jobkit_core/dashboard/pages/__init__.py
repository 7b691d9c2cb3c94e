"""The pages and their actions. They read and change things only through `ctx.admin`, which applies the tenant."""
