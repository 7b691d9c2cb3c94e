-- Writes jobs. Each record lists the indexes that it belongs to, so nothing here knows what a state means.

local added, removed, decoded = {}, {}, {} -- the jobs of one call mostly share their memberships

local function in_chunks(command, key, values)
  for first = 1, #values, CHUNK do
    call(command, key, unpack(values, first, math.min(first + CHUNK - 1, #values)))
  end
end

-- `text` has `width` lines for each job, and the first is its id. Returns the lines, the ids and the stored records.
local function read_batch(text, width)
  local all, ids, count, from, size = {}, {}, 0, 1, #text
  while from <= size do
    local stop = find(text, '\n', from, true) or size + 1
    count = count + 1
    all[count], from = sub(text, from, stop - 1), stop + 1
  end
  for position = 1, count / width do ids[position] = all[width * (position - 1) + 1] end
  return all, ids, fetch(JOBS, ids)
end

-- Collects the job's member of each of its indexes in `changes`, which is `added` or `removed`. `write` applies them.
local function collect(changes, memberships, id, record)
  local list = decoded[memberships]
  if not list then
    list = cjson.decode(memberships)
    decoded[memberships] = list
  end
  for position = 1, #list do
    local each = list[position]
    local members = changes[each[1]]
    if not members then
      members = { count = 0 }
      changes[each[1]] = members
    end
    local count = members.count + 1
    if changes == added then members[count], count = '0', count + 1 end
    members[count], members.count = each[2] and each[2] .. sub(record, 1, 18) .. id .. each[3] or id, count
  end
end

local function collect_record(changes, id, record)
  collect(changes, sub(record, 19, find(record, '\t', 19, true) - 1), id, record)
end

local function version_of(record)
  return tonumber(match(record, '%d+', end_of_memberships(record)))
end

-- A script is never rolled back, but a full server checks only its first write. Removals come first, so that
-- workers carry on when the server is full, while an insert is refused whole.
local function write(records, channel)
  for index, members in pairs(removed) do
    in_chunks('ZREM', PREFIX .. index, members)
    local queue = match(index, '^ready:(.*)')
    if queue and call('EXISTS', PREFIX .. index) == 0 then call('SREM', QUEUES, queue) end
  end
  local filled = false
  for index, members in pairs(added) do
    in_chunks('ZADD', PREFIX .. index, members)
    local queue = match(index, '^ready:(.*)')
    if queue then filled = call('SADD', QUEUES, queue) end
  end
  in_chunks('HSET', JOBS, records) -- last, so that an insert which was cut short is repeated whole
  -- A user who may not publish must not be told that the write failed.
  if filled and channel ~= '' then redis.pcall('PUBLISH', channel, '') end
  added, removed = {}, {}
end

-- Four lines for each job: id, record, body and fixed memberships. `...` are the indexes of the first job's keys.
function operations.insert(text, channel, ...)
  local given, ids, stored = read_batch(text, 4)
  for position = 1, stored[1] and 0 or select('#', ...) do
    local holder = call('ZRANGE', PREFIX .. select(position, ...), 0, 0)[1]
    if holder then return holder end
  end
  local records, bodies, count, seen = {}, {}, 0, {} -- the inbox may hold a job twice
  for position = 1, #ids do
    if not (stored[position] or seen[ids[position]]) then
      local id, record, body, fixed = unpack(given, 4 * position - 3, 4 * position)
      seen[id] = true
      records[count + 1], records[count + 2], bodies[count + 1], bodies[count + 2] = id, record, id, body
      count = count + 2
      collect_record(added, id, record)
      if fixed ~= '[]' then collect(added, fixed, id) end
    end
  end
  in_chunks('HSET', BODIES, bodies)
  write(records, channel)
end

-- A single job is only appended to the list `inbox`, which costs a third of running a script. This stores those jobs
-- before any job is read or changed, so the inbox is invisible to callers.
function operations.empty_inbox()
  local waiting = call('LRANGE', PREFIX .. 'inbox', 0, -1)
  if waiting[1] then
    call('LTRIM', PREFIX .. 'inbox', 0, -1) -- changes nothing, but is a first write that a full server allows
    operations.insert(concat(waiting, '\n'), '')
    call('DEL', PREFIX .. 'inbox')
  end
end

function operations.claim(queue, limit, min_priority, skip_names, stamp, bytes)
  local skipped, ids, from = {}, {}, '-'
  for _, name in ipairs(cjson.decode(skip_names)) do skipped[name] = true end
  limit = tonumber(limit)
  local below, skips, count = string.format('(%03d', 101 - min_priority), next(skipped), 0
  local page = skips and CHUNK or limit
  repeat
    local members = call('ZRANGEBYLEX', PREFIX .. 'ready:' .. queue, from, below, 'LIMIT', 0, page)
    for position = 1, #members do
      if count < limit and not (skips and skipped[sub(members[position], 54)]) then
        count = count + 1
        ids[count] = sub(members[position], 22, 53)
      end
    end
    from = '(' .. (members[#members] or '')
  until count == limit or #members < page
  local records, contents, stamped, stored, bodies = {}, {}, {}, fetch_jobs(ids, bytes)
  for position = 1, #stored do
    local id, record = ids[position], stored[position]
    local first = find(record, '\t', 19, true)
    local second = find(record, '\t', first + 1, true)
    local once_claimed, version, rest = sub(record, first + 1, second - 1), match(record, '(%d+),null()', second)
    stamped[version] = stamped[version] or version + 1 .. ',' .. stamp
    contents[position] = stamped[version] .. sub(record, rest)
    records[2 * position - 1] = id
    records[2 * position] = sub(record, 1, 18) .. once_claimed .. '\t\t' .. contents[position]
    collect(removed, sub(record, 19, first - 1), id, record)
    collect(added, once_claimed, id, record)
  end
  write(records, '')
  return rows(contents, bodies)
end

function operations.claim_lone_queue(paused_kind, queue, ...)
  local heads = operations.heads(paused_kind)
  return #heads == 1 and heads[1][1] == queue and operations.claim(queue, ...) or {}
end

-- Two lines for each job: id and next record.
function operations.update(text, channel)
  local given, ids, stored = read_batch(text, 2)
  local records, lost, count = {}, {}, 0
  for position = 1, #ids do
    local id, old, new = ids[position], stored[position], given[2 * position]
    if old and version_of(old) + 1 == version_of(new) then
      collect_record(removed, id, old)
      collect_record(added, id, new)
      records[count + 1], records[count + 2], count = id, new, count + 2
    else
      lost[#lost + 1] = id
    end
  end
  write(records, channel)
  return lost
end

-- Three lines for each job: id, version, and fixed memberships.
function operations.delete(text)
  local given, _, stored = read_batch(text, 3)
  local won, lost = {}, {}
  for position, record in ipairs(stored) do
    local id, version, fixed = unpack(given, 3 * position - 2, 3 * position)
    if record and version_of(record) == tonumber(version) then
      collect_record(removed, id, record)
      collect(removed, fixed, id)
      won[#won + 1] = id
    else
      lost[#lost + 1] = id
    end
  end
  write({}, '')
  in_chunks('HDEL', JOBS, won)
  in_chunks('HDEL', BODIES, won)
  return lost
end
