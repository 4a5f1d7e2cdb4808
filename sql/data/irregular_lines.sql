-- One row for each of the first `max_lines` lines of a text file that is not a clean data row.
-- `non_data_lines` match `row_pattern` but hold no data: the header, and bare delimiters.
select line
from $lines
where not regexp_full_match(line, $row_pattern)
    or line in ($non_data_lines)
    -- Unless the first column is text, a subtotal label must follow a blank first field. Testing
    -- the first character is much cheaper than a second regular expression.
    or case
        when $is_first_column_text or ascii(line) in (ascii($delimiter), ascii(' '), ascii('"'))
            then regexp_matches(line, $subtotal_pattern)
    end
limit $max_lines
