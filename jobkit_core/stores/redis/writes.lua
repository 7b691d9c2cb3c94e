-- Writes jobs. Each record's header lists the indexes that it is in, so nothing here knows what a state means.

local VERSION, BY_TIME, STAMP, IS_PROCESSING, MEMBERSHIPS = 1, 2, 3, 4, 5 -- the parts of a header
local JOURNAL, JOURNAL_KEYS = PREFIX .. 'journal', INDEX .. 'journal'
local added, removed, should_wake = {}, {}, false -- changes of the indexes, which `write_indexes` applies
local decoded = {} -- the jobs of one call mostly share their headers

local function header_of(record)
  local text = sub(record, 19, find(record, '\t', 19, true) - 1)
  local header = decoded[text]
  if not header then
    header = decode(text)
    decoded[text] = header
  end
  return header, text
end

-- The header that holds while a job is processing. A claim has raised its version, and taken it from the waiting index.
local function header_of_claim(text)
  local header = decoded[text]
  if not header then
    local claim = decode(text)
    header = claim[2]
    if claim[1] then
      header[VERSION], header[BY_TIME] = header[VERSION] + 1, false
      header[STAMP], header[IS_PROCESSING] = claim[1], true
    end
    decoded[text] = header
  end
  return header
end

-- Each job's header, or false. The records are read only for the jobs that are not processing.
local function stored_headers(ids)
  local headers, records, others, places = fetch(CLAIMS, ids), {}, {}, {}
  for position = 1, #ids do
    if headers[position] then
      headers[position] = header_of_claim(headers[position])
    else
      others[#others + 1], places[#places + 1] = ids[position], position
    end
  end
  for number, record in ipairs(fetch(RECORDS, others)) do
    if record then headers[places[number]], records[places[number]] = header_of(record), record end
  end
  return headers, records
end

-- `text` has `width` lines for each job, and the first is its id. Returns the lines and the ids.
local function read_batch(text, width)
  local lines, ids, count, from, size = {}, {}, 0, 1, #text
  while from <= size do
    local stop = find(text, '\n', from, true) or size + 1
    count = count + 1
    lines[count], from = sub(text, from, stop - 1), stop + 1
  end
  for position = 1, count / width do ids[position] = lines[width * (position - 1) + 1] end
  return lines, ids
end

local function collect(changes, index, member)
  local members = changes[index]
  if not members then
    members = { count = 0 }
    changes[index] = members
  end
  local count = members.count + 1
  if changes == added then members[count], count = '0', count + 1 end
  members[count], members.count = member, count
end

-- Collects the job's member of each index of `header` in `changes`, but for those that the header `kept` has too.
local function collect_header(changes, id, header, record, kept)
  for position = MEMBERSHIPS, #header, 2 do
    local index, prefix, is_kept = header[position], header[position + 1], false
    for other = MEMBERSHIPS, kept and #kept or 0, 2 do
      if kept[other] == index and kept[other + 1] == prefix then is_kept = true end
    end
    if not is_kept then collect(changes, index, prefix .. id) end
  end
  local by_time = header[BY_TIME]
  if by_time then
    collect(changes, by_time[1], by_time[2] .. sub(record, 1, 18) .. id .. by_time[3])
    should_wake = should_wake or (changes == added and by_time[4])
  end
end

local function collect_fixed(changes, id, text)
  local memberships = decode(text)
  for position = 1, #memberships, 2 do collect(changes, memberships[position], memberships[position + 1] .. id) end
end

-- A script is never rolled back, but a full server checks only its first write. Removals come first, so that
-- workers carry on when the server is full, while an insert is refused whole.
local function write_indexes()
  for index, members in pairs(removed) do in_chunks('ZREM', INDEX .. index, members) end
  for index, members in pairs(added) do in_chunks('ZADD', INDEX .. index, members) end
  added, removed = {}, {}
end

local function wake_workers(channel)
  -- A user who may not publish must not be told that the write failed.
  if should_wake and channel ~= '' then redis.pcall('PUBLISH', channel, '') end
end

-- Four lines for each job: id, record, body and fixed memberships. `...` are the first job's keys.
function operations.insert(text, channel, ...)
  local lines, ids = read_batch(text, 4)
  local stored = fetch(RECORDS, ids)
  for position = 1, stored[1] and 0 or select('#', ...) do
    local holder = starting_with(INDEX .. 'key', select(position, ...) .. '\0', '1')[1]
    if holder then return sub(holder, -32) end
  end
  local records, bodies, claims, count, seen = {}, {}, {}, 0, {} -- the inbox may hold a job twice
  for position = 1, #ids do
    local id = ids[position]
    if not (stored[position] or seen[id]) then
      local record, body, fixed = lines[4 * position - 2], lines[4 * position - 1], lines[4 * position]
      local header, header_text = header_of(record)
      seen[id] = true
      records[count + 1], records[count + 2], bodies[count + 1], bodies[count + 2] = id, record, id, body
      count = count + 2
      collect_header(added, id, header, record)
      if fixed ~= '[]' then collect_fixed(added, id, fixed) end
      if header[IS_PROCESSING] then claims[#claims + 1], claims[#claims + 2] = id, '[false,' .. header_text .. ']' end
    end
  end
  in_chunks('HSET', BODIES, bodies)
  write_indexes()
  in_chunks('HSET', CLAIMS, claims)
  in_chunks('HSET', RECORDS, records) -- last, so that an insert which was cut short is repeated whole
  wake_workers(channel)
end

-- It runs before any job is read or changed, so the inbox is invisible to callers. See inbox.py.
function operations.empty_inbox()
  local inbox = PREFIX .. 'incoming'
  local waiting = call('LRANGE', inbox, '0', '-1')
  if waiting[1] then
    call('LTRIM', inbox, '0', '-1') -- changes nothing, but is a first write that a full server allows
    operations.insert(concat(waiting, '\n'), '')
    call('DEL', inbox)
    should_wake = false -- whoever appended them has woken the workers
  end
end

-- The rest of ARGV is each job's id and next record. With a `body`, there is one job.
function operations.update(channel, body)
  local ids, given = {}, ARGV
  for position = 1, (#given - 3) / 2 do ids[position] = given[2 * position + 2] end
  local headers, stored = stored_headers(ids)
  local records, claims, released, lost, count, releases = {}, {}, {}, {}, 0, 0
  for position = 1, #ids do
    local id, old, record = ids[position], headers[position], given[2 * position + 3]
    local new, header_text = header_of(record)
    if old and old[VERSION] + 1 == new[VERSION] then
      collect_header(removed, id, old, stored[position], new)
      collect_header(added, id, new, record, old)
      records[count + 1], records[count + 2], count = id, record, count + 2
      if old[IS_PROCESSING] then released[releases + 1], releases = id, releases + 1 end
      if new[IS_PROCESSING] then claims[#claims + 1], claims[#claims + 2] = id, '[false,' .. header_text .. ']' end
    else
      lost[#lost + 1] = id
    end
  end
  call('HDEL', CLAIMS, '') -- changes nothing, but is a first write that a full server allows
  write_indexes()
  in_chunks('HDEL', CLAIMS, released)
  in_chunks('HSET', CLAIMS, claims)
  in_chunks('HSET', RECORDS, records)
  if body ~= '' and count > 0 then call('HSET', BODIES, ids[1], body) end
  wake_workers(channel)
  return lost
end

local function remove_from_journal(fields)
  in_chunks('ZREM', JOURNAL_KEYS, fields)
  in_chunks('HDEL', JOURNAL, fields)
end

-- Three lines for each job: id, version, and fixed memberships.
function operations.delete(text)
  local lines, ids = read_batch(text, 3)
  local headers, stored = stored_headers(ids)
  local won, lost = {}, {}
  for position, id in ipairs(ids) do
    local header, version, fixed = headers[position], lines[3 * position - 1], lines[3 * position]
    if header and header[VERSION] == tonumber(version) then
      collect_header(removed, id, header, stored[position])
      if fixed ~= '[]' then collect_fixed(removed, id, fixed) end
      won[#won + 1] = id
    else
      lost[#lost + 1] = id
    end
  end
  write_indexes()
  for _, hash in ipairs({ RECORDS, BODIES, CLAIMS }) do in_chunks('HDEL', hash, won) end
  if call('EXISTS', JOURNAL_KEYS) == 1 then
    for _, id in ipairs(won) do remove_from_journal(starting_with(JOURNAL_KEYS, id, '-1')) end
  end
  return lost
end
