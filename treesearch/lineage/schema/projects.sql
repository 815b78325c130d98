create table projects (
    name text primary key,
    max_vms integer,
    max_bytes integer,
    tree_bytes integer not null default 0,  -- the sum over its trees, which each step would otherwise add up
    created real not null
);
insert into projects (name, created) values ('default', cast(strftime('%s') as real));

create trigger tree_counted after insert on trees begin
    update projects set tree_bytes = tree_bytes + new.bytes where name = new.project;
end;
create trigger tree_recounted after update of bytes on trees begin
    update projects set tree_bytes = tree_bytes + new.bytes - old.bytes where name = new.project;
end;
create trigger tree_uncounted after delete on trees begin
    update projects set tree_bytes = tree_bytes - old.bytes where name = old.project;
end;

create table api_keys (
    id text primary key,
    project text not null references projects on delete cascade,
    digest text not null unique,  -- SHA-256. A key is 160 random bits, so a slow hash would add nothing
    read_only integer not null,
    label text not null,
    created real not null
);
